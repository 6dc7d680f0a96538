"""Sample a case at default settings, in a process of its own with a cap on its CPU time."""

import multiprocessing
import signal
import time
import traceback

import pymc as pm

import pymc_rdim
from benchmarks.generated.judging import CHAINS, DRAWS, judge
from benchmarks.judging import draws_of, smallest_ess

CAP_SECONDS = 60
HUNG_SECONDS = 3600  # Of wall time: a deadlock uses no CPU, so it never reaches the cap.
MOST_LISTED = 8  # Of the things that were off.


def measure(case, seed, cap):
    """Return a run's record. At the cap, SIGPROF ends the process."""
    began = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, cap)
    try:
        with case.precision(), case.model:
            step = pymc_rdim.RejectionIndependenceMH(progressbar=False)
            idata = pm.sample(
                DRAWS, step=step, chains=CHAINS, cores=1, random_seed=seed, progressbar=False
            )
            seconds = time.process_time() - began
            diagnosis, evidence = (
                pymc_rdim.diagnose(idata),
                pymc_rdim.log_marginal_likelihood(idata),
            )
    except (pymc_rdim.ModelError, pymc_rdim.BudgetError) as error:
        return {"verdict": "refused", "said": [str(error)], "seconds": time.process_time() - began}
    except Exception:
        said = [traceback.format_exc()]
        return {"verdict": "crashed", "said": said, "seconds": time.process_time() - began}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    names = [rv.name for rv in case.model.free_RVs]
    draws = case.quantities({name: draws_of(idata, name) for name in names})
    ess = smallest_ess(idata, names)
    verdict, off = judge(case, draws, ess, diagnosis, evidence, seconds)
    return {
        "verdict": verdict,
        "off": off[:MOST_LISTED],
        "said": list(dict.fromkeys(diagnosis.problems + evidence.reasons)),
        "seconds": seconds,
        "ess": ess,
        "evidence_error": evidence.estimate - case.log_evidence,
        "evidence_mcse": evidence.mcse,
    }


def run(case, seed, cap=CAP_SECONDS):
    """Return the record of one case, whatever becomes of the process that samples it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(measure(case, seed, cap)))
    process.start()
    sender.close()
    try:
        has_ended = receiver.poll(HUNG_SECONDS + cap)
        result = receiver.recv() if has_ended else {"verdict": "crashed", "said": ["Hung."]}
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGPROF:
            result = {"verdict": "slow", "said": ["Cut off."], "seconds": cap}
        else:
            result = {"verdict": "crashed", "said": [f"Exit code {process.exitcode}."]}
    finally:
        process.kill()
        process.join()
    described = {"seed": seed, "parts": list(case.parts), "spellings": case.spellings}
    return described | {"verdict": None, "off": [], "seconds": None, "ess": None} | result
