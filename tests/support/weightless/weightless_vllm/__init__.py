"""A vLLM platform that sleeps where a GPU would compute. It uses vLLM 0.36's internal APIs."""

import os

# Holds the stand-in model's settings as JSON. Without it, this plugin leaves vLLM alone.
SETTINGS_VARIABLE = "WARMROUTE_WEIGHTLESS"


def platform_name():
    return f"{__name__}.platform.Weightless" if SETTINGS_VARIABLE in os.environ else None
