"""Where an engine's first process begins. It imports nothing of SGLang's, so the tests' own process may import it."""

import os


def serve(pipe, environment, log, options):
    os.environ.update(environment)
    os.setsid()
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from . import host

    host.serve(pipe, options)
