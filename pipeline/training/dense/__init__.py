"""Dense networks without Keras: what they are, how they predict, and the native core that trains them."""
