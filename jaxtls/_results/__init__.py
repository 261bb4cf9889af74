"""Result types of the public API, with their predictions and text and dataframe output."""
