"""From a step's data to an update of the weights, a module for each kind of objective."""
