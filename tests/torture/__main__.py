"""python -m tests.torture --kills 1000 --seed 1"""

import argparse
import sys
from functools import partial

from tests.torture.forker import SABOTAGE
from tests.torture.run import torture
from tests.torture.scenarios import SCENARIOS, TARGETS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=sys.modules[__package__].__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="how many loaders to kill at work")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=60, help="start no episode after this long")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--sabotage", nargs="+", choices=SABOTAGE, default=(), help="safeguards to take out")
    arguments = parser.parse_args()
    figures = torture(**vars(arguments), report=partial(print, file=sys.stderr, flush=True))
    print(figures)
    return 1 if figures.violations or figures.kills < arguments.kills else 0


sys.exit(main())
