"""Our own HMC reference, and finding what a run is judged against."""
