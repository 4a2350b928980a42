"""Cases of transport pools, and the model that they are held to."""
