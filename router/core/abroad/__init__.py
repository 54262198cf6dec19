"""Decides which jobs go to other regions, from the summaries that regions exchange."""

from warmroute.router.core.abroad.landmarks import SUMMARY_S, Summaries
from warmroute.router.core.abroad.region import Region
from warmroute.router.core.abroad.scheduler import RegionScheduler

__all__ = ["SUMMARY_S", "Region", "RegionScheduler", "Summaries"]
