"""The cascade of Blum et al., with its objects, training and evaluation; see docs/papers.md."""
