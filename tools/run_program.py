"""Run one of the programs that hyperfed can fetch: run_program.py NAME [ARGUMENT...]"""

import os
import sys

from hyperfed.errors import HyperfedError
from hyperfed_services.runtime.programs import find_programs


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    name, *arguments = sys.argv[1:]
    try:
        program = find_programs(name)[name]
    except HyperfedError as error:
        sys.exit(str(error))
    os.execv(program, [str(program), *arguments])


if __name__ == "__main__":
    main()
