"""What the callbacks for Hugging Face's Trainer and for Lightning share. It imports neither library."""
