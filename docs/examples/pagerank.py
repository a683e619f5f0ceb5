"""PageRank by power iteration."""

import argparse
import functools

import jax
import jax.numpy as jnp

import graphs
from sparse_jit import asarray, sparse_jit


@functools.partial(sparse_jit, static_argnames="iterations")
def pagerank(links, iterations=50, damping=0.85):
    """`links[i, j]` is the weight of the link from j to i."""
    count, outgoing = len(links), links.sum(0)
    share = jnp.where(outgoing > 0, damping / outgoing, 0)

    def iterate(_, rank):
        passed_on = links @ (share * rank)
        return passed_on + (1 - passed_on.sum()) / count

    return jax.lax.fori_loop(0, iterations, iterate, jnp.full(count, 1 / count, links.dtype))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", help="a Matrix Market file; by default, a random graph")
    rank = pagerank(asarray(graphs.adjacency(parser.parse_args(arguments).graph)))
    for node in jnp.argsort(-rank)[:5]:
        print(f"node {node}: {rank[node]:.5f}")
    return rank


if __name__ == "__main__":
    main()
