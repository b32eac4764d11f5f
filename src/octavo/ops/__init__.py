"""The public functions and layers. Each checks its arguments once, and then hands the work to its device's backend."""
