"""One pass over the chunks, and its gradients."""
