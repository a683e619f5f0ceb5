"""Cut a graph into communities by the lowest eigenvectors of its Laplacian, and draw it by them."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.cluster.vq import kmeans2
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

import graphs
from sparse_jit import sparse_jit


def lowest_modes(adjacency, count):
    """This reads as a dense decomposition, but only the columns that it returns are computed."""
    scales = adjacency.sum(1) ** -0.5
    laplacian = jnp.eye(len(scales)) - scales[:, None] * adjacency * scales
    values, vectors = jnp.linalg.eigh(laplacian)
    return values[1:count], scales[:, None] * vectors[:, 1:count]


def towns(count, size=2000):
    """Points around a ring of centres, each joined to its nearest neighbours."""
    rng, angles = np.random.default_rng(0), np.repeat(np.arange(count), size) * 2 * np.pi / count
    points = 0.9 * count * np.c_[np.cos(angles), np.sin(angles)] + rng.normal(size=(len(angles), 2))
    near = KDTree(points).query(points, 9)[1][:, 1:]
    ends = np.repeat(np.arange(len(points)), 8), near.ravel()
    links = scipy.sparse.csr_array((np.ones(near.size), ends))
    return ((links + links.T) != 0).astype(float)


def draw(adjacency, places, labels, file):
    import matplotlib.pyplot as plt
    from matplotlib.collections import LineCollection

    ends = np.transpose(scipy.sparse.triu(adjacency).coords)
    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    colours = plt.get_cmap("tab10")(labels[ends[:, 0]] % 10)
    axes.add_collection(LineCollection(places[ends, :2], colors=colours, linewidths=0.5))
    axes.autoscale()
    axes.set(xlabel="second eigenvector", ylabel="third eigenvector", xticks=[], yticks=[])
    axes.set_title(f"{len(labels):,} nodes in {labels.max() + 1} clusters")
    figure.savefig(file, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "graph", nargs="?", help="a Matrix Market file; by default, a ring of towns"
    )
    parser.add_argument("--clusters", type=int, default=6, choices=range(3, 51), metavar="3..50")
    parser.add_argument("--plot", metavar="FILE.png", help="draw the graph; this needs matplotlib")
    options = parser.parse_args(arguments)
    adjacency = graphs.adjacency(options.graph) if options.graph else towns(options.clusters)
    _, parts = connected_components(adjacency)
    is_kept = parts == np.bincount(parts).argmax()  # each small part would take a cluster
    adjacency = adjacency[is_kept][:, is_kept].astype(float)

    with jax.enable_x64(True):  # a large graph's lowest eigenvalues are below float32's rounding
        modes = sparse_jit(lowest_modes, static_argnums=1)(adjacency, options.clusters)
    values, places = map(np.asarray, modes)
    _, labels = kmeans2(places / places.std(), options.clusters, minit="++", rng=0)
    one, other = adjacency.tocoo().coords
    cut = np.mean(labels[one] != labels[other])
    print(f"eigenvalues: {values}\ncluster sizes: {np.bincount(labels)}\nedges cut: {cut:.2%}")
    if options.plot:
        draw(adjacency, places, labels, options.plot)
    return labels, cut


if __name__ == "__main__":
    main()
