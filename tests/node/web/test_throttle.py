from node.web.throttle import LoginThrottle


def test_throttle_doubles_delay_without_locking_out_other_addresses():
    now = [0.0]
    throttle, delays_s = LoginThrottle(lambda: now[0]), []
    for _ in range(11):
        delays_s.append(throttle.register_attempt("admin", "a"))
        now[0] += delays_s[-1]
    assert (delays_s, throttle.register_attempt("admin", "b")) == ([0] * 5 + [2, 0, 4, 0, 8, 0], 0)
