"""Search for failures with atheris, which needs `pip install atheris`.

    python -m tests.fuzz SECONDS TARGET...

Each distinct failure is printed once, with the input that `Targets.accepts` repeats it from.
"""

import resource
import signal
import sys
import tempfile
import traceback

import atheris

MEMORY_CAP = 4 * 2**30
CPU_SECONDS_PER_INPUT = 10


class TooSlow(BaseException):
    """No handler in the package catches this."""


def interrupt(*_):
    raise TooSlow


def search(targets, names, seconds):
    seen = set()

    def try_one(data):
        name = names[sum(data[:1]) % len(names)]
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_INPUT)
        try:
            targets.accepts(name, data[1:])
        except (Exception, TooSlow) as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (place := (type(error), last.filename, last.lineno)) not in seen:
                seen.add(place)
                print(f"FAILURE {name} {data[1:].hex()}\n{traceback.format_exc(-4)}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)

    signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    options = [f"-max_total_time={seconds}", "-max_len=96", "-len_control=0", "-rss_limit_mb=0"]
    atheris.Setup([sys.argv[0], *options], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    with atheris.instrument_imports(include=["paramreg"]):
        from tests.fuzz.targets import Targets

        with tempfile.TemporaryDirectory() as folder:
            search(Targets(folder), sys.argv[2:], int(sys.argv[1]))
