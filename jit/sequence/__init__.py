"""The kernels of the sequence ops. They see every tensor as a matrix of rows."""
