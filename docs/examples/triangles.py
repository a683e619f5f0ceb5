"""Count a graph's triangles. `A @ A` is computed only where `A` has an entry."""

import argparse

import numpy as np

import graphs
from sparse_jit import sparse_jit


@sparse_jit
def triangles(adjacency):
    return (adjacency * (adjacency @ adjacency)).sum() // 6


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", help="a Matrix Market file; by default, a random graph")
    adjacency = graphs.adjacency(parser.parse_args(arguments).graph).astype(np.int32)
    count = int(triangles(adjacency))
    print(f"{adjacency.shape[0]} nodes, {adjacency.nnz // 2} edges, {count} triangles")
    return count


if __name__ == "__main__":
    main()
