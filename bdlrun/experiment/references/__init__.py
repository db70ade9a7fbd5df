"""What a run is judged against: choosing a reference, and making our own."""
