"""What `lab up --registry` and `lab up --kubelet` add to the lab."""
