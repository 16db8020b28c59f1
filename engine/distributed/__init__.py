"""Several devices: one model split over ranks, or many replicas behind a router."""
