"""Who is in the cluster: the records in the store, and how members join, drain and leave."""
