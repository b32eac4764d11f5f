"""The cost of refusing a huge prompt, and of fingerprinting a model's weights for its first save.

Each is measured in a fresh process, which runs this file with the job's name.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pydoc_data.topics import topics

from programs import output
from scaling import seconds_and_megabytes

import octavo


def _refusal() -> Callable[[], object]:
    llm = octavo.LLM("ibm-granite/granite-3.1-1b-a400m-instruct")
    manual = "".join(topics.values())
    messages = [{"role": "user", "content": (manual * 99)[:10_000_000]}]

    def refuse() -> None:
        with suppress(ValueError):
            llm.chat(messages)
            raise AssertionError("the prompt was accepted")

    return refuse


def _first_save() -> Callable[[], object]:
    prefix = octavo.LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct").prefill("Hello")
    return partial(prefix.save, f"{_folder.name}/state")


_folder = tempfile.TemporaryDirectory()
# Each function does its set-up, and returns the call to measure.
_JOBS = {
    "Refusing 10 MB of prose, for a context of 131,072": _refusal,
    "The first save of a prefix, with 3.4 GB of weights": _first_save,
}


def guards() -> Iterator[dict]:
    for name in _JOBS:
        seconds, megabytes = map(float, output(sys.executable, __file__, name).split())
        yield {"Case": name, "Seconds": seconds, "Added MB": megabytes}


if __name__ == "__main__":
    prepare = _JOBS[sys.argv[1]]
    print(*seconds_and_megabytes(prepare()))
