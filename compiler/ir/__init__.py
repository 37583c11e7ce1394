"""What every operator lowers to: expressions for elements, and the primitives that hold them."""
