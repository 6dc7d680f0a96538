"""From a seed to a model: choose the parts, their order and their spellings, and tie them."""

from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor

from benchmarks.generated import batches
from benchmarks.generated.parts import PARTS
from benchmarks.generated.respellings import TIES, Speller, tie

CHANCES = {
    "tied": 0.85,  # Most cases, so that splitting a model into independent parts does not pay.
    "initval": 0.3,
    "float32": 0.15,
    "non-centred": 0.4,
    "rescaled": 0.3,
    "reordered": 0.3,
    "black box": 0.12,  # For each part, and one is enough to leave a model without a gradient.
}
TIE_HEIGHTS = 0.3, 1.5  # From about one posterior standard deviation to many.
TIE_DRAWS = 200  # To standardise what a tie reads.
STRETCHES = np.linspace(4, 1, 30)  # Of a draw about the mean, for an initval: farthest first.


@dataclass
class Case:
    """A model made of parts. Quantities are held by part and then by name."""

    parts: dict
    float_type: str
    model: pm.Model
    spellers: dict = field(default_factory=dict)
    spellings: list = field(default_factory=list)

    @property
    def log_evidence(self):
        return float(sum(part.log_evidence for part in self.parts.values()))

    def precision(self):
        """Return the context in which to build and sample the model."""
        return pytensor.config.change_flags(floatX=self.float_type)

    def exact(self, n):
        return {name: part.draw(n) for name, part in self.parts.items()}

    def quantities(self, draws):
        """Return the parts' quantities at draws of the model's free variables."""
        given, found = {rv: draws[rv.name] for rv in self.model.free_RVs}, {}
        for part, speller in self.spellers.items():
            values = batches.evaluate([each.quantity for each in speller.declared.values()], given)
            found[part] = dict(zip(speller.declared, values, strict=True))
        return found

    def variables(self, quantities):
        """Return the model's free variables at draws of the parts' quantities."""
        found = {}
        for part, speller in self.spellers.items():
            for name, declared in speller.declared.items():
                quantity = declared.variable.type()
                (found[declared.variable],) = batches.evaluate(
                    [declared.form.to_variable(quantity)],
                    found | {quantity: quantities[part][name]},
                )
        return {rv.name: values.astype(rv.dtype) for rv, values in found.items()}


def generate(seed):
    rng = np.random.default_rng(seed)

    def chosen(*respellings):
        return {name for name in respellings if rng.random() < CHANCES[name]}

    overall, count = chosen("tied", "initval", "float32"), rng.integers(2, 4)
    while True:
        names = rng.choice(list(PARTS), count, replace=False).tolist()
        parts = {name: PARTS[name](rng.spawn(1)[0]) for name in names}
        if "tied" not in overall or parts[names[-1]].can_shift:
            break
    return spell(parts, {name: overall | chosen(*Speller.RESPELLINGS) for name in parts}, rng)


def spell(parts, respellings, rng):
    """Write these parts into one model, in this order, each with its set of respellings."""
    overall = set().union(*respellings.values())
    case = Case(parts, "float32" if "float32" in overall else "float64", pm.Model())
    with case.precision(), case.model:
        untied = []
        for name, part in parts.items():
            shift = None
            if "tied" in overall and part.can_shift and untied:
                shift, untied = sum(shift_by(case, source, name, rng) for source in untied), []
            case.spellers[name] = speller = Speller(name, respellings[name], rng, shift)
            part.write(speller)
            untied.append(name)
            case.spellings += [f"{name}: {applied}" for applied in sorted(speller.applied)]
        if "initval" in overall:
            start_elsewhere(case)
    case.spellings += sorted(overall & {"initval", "float32"})
    return case


def shift_by(case, source, target, rng):
    """Return a function of one part by which to shift another."""
    name, draws = next(iter(case.parts[source].draw(TIE_DRAWS).items()))
    function, height = rng.choice(list(TIES)), float(rng.uniform(*TIE_HEIGHTS))
    case.spellings.append(f"{target}: shifted by {function} of {source}")
    return tie(function, case.spellers[source].declared[name].quantity, draws, height)


def start_elsewhere(case):
    """Set the initvals to an exact draw, stretched as far from the mean as the support allows."""

    def stretched(draws):
        if draws.dtype.kind == "i":
            return draws
        mean = draws.mean(axis=0)
        return mean + (STRETCHES * (draws - mean).T).T

    exact = case.exact(len(STRETCHES))
    starts = case.variables(
        {part: {name: stretched(v) for name, v in draws.items()} for part, draws in exact.items()}
    )
    logp = batches.log_density(case.model, batches.unconstrained(case.model, starts))
    farthest = np.flatnonzero(np.isfinite(logp))[0]
    for rv in case.model.free_RVs:
        case.model.set_initval(rv, starts[rv.name][farthest])
