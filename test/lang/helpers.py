"""The shortest way to run some lines in a kernel."""

import nvdsl as nv


@nv.jit
def _launch(*arguments, body, threads, blocks):
    @nv.kernel(grid=blocks, block=threads)
    def kernel():
        body(*arguments)

    kernel()


def run(body, *arguments, threads=1, blocks=1):
    """Call `body` in each thread."""
    _launch(*arguments, body=body, threads=threads, blocks=blocks)


def compiled(body, *arguments, threads=1, blocks=1):
    return _launch.compile(*arguments, body=body, threads=threads, blocks=blocks)
