"""The architecture, written once, in plain torch. These files are copied flat into every export."""
