"""As plain_rank.py, but it makes random collectives, and never sleeps. So most signals reach it within a call.

Its arguments are plain_rank.py's folder and random_collectives.py's settings.
"""

import itertools
import signal
import sys
from pathlib import Path

from plain_rank import say, take_fault
from random_collectives import RandomCollectives

from gradkeel import GradkeelError
from gradkeel._client import connect


def main(folder, settings):
    # The launcher asks the survivors of a fault to stop at once, but the soak needs this one to print its error.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    client = connect()
    try:
        collectives = RandomCollectives(client, settings, folder)
        collectives.connect_all()
        say("ready")
        for step in itertools.count():
            collectives.step(take_fault(Path(folder, str(client.rank))))
            if step % 8 == 0:
                say("step")
    except (GradkeelError, AssertionError) as error:
        say("wrong" if isinstance(error, AssertionError) else "error", str(error))
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
