"""usage: compare_losses.py RUN

Compares the losses of the DistributedDataParallel test in a run of `drop-in` on two libraries."""

import json
import sys
from pathlib import Path

# A few roundings of float32.
TOLERANCE = 1e-6


def losses_in(log: Path) -> list[float]:
    line = next(line for line in log.read_text().splitlines() if line.startswith("losses:"))
    return [float(loss) for loss in json.loads(line.removeprefix("losses:"))]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    logs = sorted(Path(sys.argv[1]).glob("logs/drop-in*/*test_ddp_has_the_losses*.log"))
    if len(logs) != 2:
        sys.exit(f"{sys.argv[1]} has {len(logs)} logs of that test; give `--library` twice")
    first, second = map(losses_in, logs)
    apart = [abs(one - other) / one for one, other in zip(first, second, strict=True)]
    print(
        f"{len(first)} losses from {first[0]:.4g} to {first[-1]:.4g}, at most {max(apart):g} apart"
    )
    sys.exit(0 if all(distance <= TOLERANCE for distance in apart) else 1)


if __name__ == "__main__":
    main()
