"""Having agents follow the operator's release."""
