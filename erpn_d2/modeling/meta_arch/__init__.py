"""The meta-architecture, with its static graph, batching and compilation."""
