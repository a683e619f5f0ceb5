"""PageRank, and a gradient of it, over several processes. Each builds only its own rows."""

import argparse
import functools
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from sparse_jit import asarray, sparse_jit

LINKS_PER_NODE = 8


def rows_of_links(begin, end, nodes):
    """Stands for reading rows `begin` to `end` of a file."""
    row = np.repeat(np.arange(begin, end), LINKS_PER_NODE)
    link = np.tile(np.arange(LINKS_PER_NODE), end - begin)
    column = (row * row * (link + 1) + 7 * link) % nodes
    weight = np.float32(1 + (row + link) % 3)
    # Every shard needs the same capacity.
    return asarray((weight, (row - begin, column)), shape=(end - begin, nodes), nse=len(row))


@sparse_jit
def pagerank(links):
    """`links` is this device's rows, with a batch axis of length one."""
    links = links[0]
    nodes, outgoing = links.shape[1], jax.lax.psum(links.sum(0), "rows")
    share = jnp.where(outgoing > 0, 0.85 / jnp.maximum(outgoing, 1e-9), 0)

    def iterate(rank, _):
        passed_on = links @ (share * jax.lax.all_gather(rank, "rows", tiled=True))
        return passed_on + (1 - jax.lax.psum(passed_on.sum(), "rows")) / nodes, None

    return jax.lax.scan(iterate, jnp.full_like(links.sum(1), 1 / nodes), length=30)[0]


def work(options):
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.process,
        initialization_timeout=options.timeout,
    )
    mesh, height = jax.sharding.Mesh(jax.devices(), "rows"), options.nodes // options.processes
    links = rows_of_links(options.process * height, (options.process + 1) * height, options.nodes)
    by_rows = jax.NamedSharding(mesh, jax.P("rows"))
    links = jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(by_rows, np.asarray(x)[None]), links
    )

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def sensitivity(weights, links):
        rank = jax.shard_map(pagerank, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))(
            links.with_data(weights)
        )
        return ((options.nodes * rank) ** 2).mean(), rank

    gradient, rank = (np.asarray(x.addressable_data(0)) for x in sensitivity(links.data, links))
    print(f"process {options.process}: {height} rows, whose ranks add up to {rank.sum():.4f}")
    if options.save:
        np.savez(f"{options.save}/{options.process}.npz", rank=rank, gradient=gradient[0])
    jax.distributed.shutdown()


def launch(options, arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, *arguments, "--coordinator", address, "--process"]
    children = [subprocess.Popen([*command, str(n)]) for n in range(options.processes)]
    deadline = time.monotonic() + options.timeout
    try:
        while None in (codes := [child.poll() for child in children]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
    finally:
        for child in children:
            child.kill()  # jax.distributed catches SIGTERM
            child.wait()
    if codes != [0] * options.processes:
        sys.exit(f"the processes failed or timed out: {codes}")


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--nodes", type=int, default=120_000)
    parser.add_argument("--timeout", type=int, default=300, help="seconds")
    parser.add_argument("--save", help="a folder for each process's ranks and gradient")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0; without it, all start here")
    parser.add_argument("--process", type=int, help="this one's number, with --coordinator")
    options = parser.parse_args(arguments)
    if options.nodes % options.processes:
        parser.error("--processes must divide --nodes")
    if options.coordinator:
        work(options)
    else:
        launch(options, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
