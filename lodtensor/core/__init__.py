"""LoD, LoDTensor, Scope, the Op base, Program, tracing and autodiff. Knows no particular op."""
