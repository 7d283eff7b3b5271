"""The nets and solvers of the paper, their generator, and the Caffe messages they are made of."""
