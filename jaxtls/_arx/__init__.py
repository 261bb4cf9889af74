"""ARX models: order selection, noise, fitting, simulation and the state-space form."""
