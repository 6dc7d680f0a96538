"""The one loop that refits a mixture to its trials, the audit, and the choice of c."""
