"""In a job on the mock, a sleep takes no time: it moves the mock's clock."""

import os
import time


def sleep(seconds: float) -> None:
    with open(os.path.join(os.environ["MOCK_ROOT"], "waits"), "a") as waits:
        print(seconds, file=waits)


time.sleep = sleep
