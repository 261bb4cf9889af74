"""Everything that depends on the compiler or on the platform."""
