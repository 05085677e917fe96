"""What the image, audio and video stages share: field detection, fetching and the base op of decoders."""
