"""What is wrong with such a layer, and the verdict and advice that follow."""
