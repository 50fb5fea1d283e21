"""What a prepared model does when it generates."""
