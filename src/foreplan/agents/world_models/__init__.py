"""World Models (Ha and Schmidhuber, 2018): a VAE, an MDN-RNN and an evolved controller."""
