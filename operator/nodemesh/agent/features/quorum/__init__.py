"""This node's etcd member."""
