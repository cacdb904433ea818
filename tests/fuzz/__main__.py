"""python -m tests.fuzz [CASES] [SEED] [TARGET…] prints one case of each fault, and exits with 1 if there is any."""

import contextlib
import random
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from modelkiln.contract.errors import LONGEST_TEXT, ModelkilnError
from tests.fuzz.targets import TARGETS

CPU_SECONDS = 2  # For one case. The usual one takes a thousandth of that.
MEMORY_BYTES = 2**29  # Beyond what the libraries hold.
LONGEST_CASE = 2**18
PIECES = [
    *(b"\0", b"\xff", b"\xff\xff\xff\x7f", b"\xff" * 8, b"\x80", b"\n", b" ", b"#", b"/", b"..", b"9" * 30, b"-1"),
    *(
        b"[",
        b"]",
        b"{",
        b"}",
        b",",
        b'"',
        b"\\ud800",
        b"\\u0000",
        b"null",
        b"NaN",
        b"1e999",
        b"[[]]",
        b"{}",
        b"\xc2\xb2",
    ),
]


class TooSlow(BaseException):
    """No parser may catch it."""


def mutated(data, seeds, choices):
    for _ in range(choices.choice([1, 1, 1, 2, 4])):
        start = choices.randrange(len(data) + 1)
        end = start + choices.choice([0, 1, 1, 2, 4, 16])
        other, piece = choices.choice(seeds), choices.choice(PIECES)
        middle = choices.choice(
            [
                choices.randbytes(end - start),
                bytes(byte ^ 1 << choices.randrange(8) for byte in data[start:end]),
                piece,
                b"",
                other[choices.randrange(len(other)) :][:40],
                (data[start:end] or piece) * choices.choice([2, 30, 3000]),
            ]
        )
        end = start + len(middle) if choices.random() < 0.3 else len(data) if choices.random() < 0.05 else end
        data = (data[:start] + middle + data[end:])[:LONGEST_CASE]
    return data


def faults_of(name, count, seed, folder):
    """The shortest case for each place at which the parser fails."""
    (parse, seeds), choices, faults = TARGETS[name], random.Random(seed), {}
    for _ in range(count):
        data = mutated(choices.choice(seeds), seeds, choices)
        try:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                parse(data, folder)
            except ModelkilnError as error:
                assert error.failure.code != "internal_error"
                assert len(error.failure.model_dump_json()) < 10 * LONGEST_TEXT
        except (Exception, TooSlow) as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "modelkiln" in frame.filename]
            place = f"{name}: {type(error).__name__} at {ours[-1].name if ours else 'its result'}"
            if len(data) < len(faults.get(place, (data + b" ",))[0]):
                faults[place] = data, str(error)[:200]
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return faults


def interrupt(*_signal):
    raise TooSlow


def main(count="100000", seed="0", *names):
    signal.signal(signal.SIGPROF, interrupt)
    limit = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + MEMORY_BYTES
    with contextlib.suppress(ValueError):  # A lower limit may be in force.
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with tempfile.TemporaryDirectory() as folder:
        faults = {
            place: case
            for name in names or TARGETS
            for place, case in faults_of(name, int(count), int(seed), Path(folder)).items()
        }
    for place, (data, said) in faults.items():
        print(f"{place}: {said!r}\n    {len(data)} bytes: {data[:300]!r}")
    print(f"{len(faults)} faults in {count} cases of each of {', '.join(names or TARGETS)}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
