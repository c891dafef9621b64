"""The method of Tschuchnig et al. (arXiv:2507.06067), with its data, training and evaluation; see docs/papers.md."""
