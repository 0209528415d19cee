"""The loop over chunks of rows, and its gradients. It knows nothing about any loss.

There are N rows, n to a chunk, and a head takes H hidden units to V classes.
"""
