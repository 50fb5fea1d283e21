"""The recurrent and convolutional layers of hybrid models."""
