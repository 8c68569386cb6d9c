"""Running one history of a world, and cleaning up after it."""


def run_to_end(world, live, is_over=None):
    """Raises the first violation. A world is over when its threads have all ended, or `is_over` says so."""
    clock = world.clock
    try:
        clock.spawn(live)
        clock.run(until=lambda: world.violation or (is_over and is_over()))
        ended = is_over() if is_over else not clock.strands
        world.require(ended, "progress", f"{len(clock.strands)} threads spin, or wait for good")
    finally:
        for machine in world.machines:
            machine.kill()
        clock.close()
    if world.violation:
        raise world.violation
    return world
