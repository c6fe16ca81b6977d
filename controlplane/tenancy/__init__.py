"""The cluster's policy and its tenants' keys: their stored form, and how they are kept."""
