"""Settings under which Hypothesis draws the same examples in every run."""

from hypothesis import HealthCheck, Phase

SEEDED = {
    "derandomize": True,
    "deadline": None,
    "database": None,
    "phases": [Phase.explicit, Phase.generate],
    "suppress_health_check": list(HealthCheck),
}
