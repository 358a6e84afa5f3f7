"""Private. Which tensors have a token axis, and which nodes treat each token alone."""
