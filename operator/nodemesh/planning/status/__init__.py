"""The phases and conditions of NodeClusters and Nodes."""
