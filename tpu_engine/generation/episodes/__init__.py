"""An episode is a prompt, the model's turns, and the results of the tools that it calls between them."""
