package task

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/openenvvm/openenvvm/internal/openenv"
)

// networkKeys are those of an environment's table, or of a phase's.
type networkKeys struct {
	NetworkMode   string   `toml:"network_mode"`
	AllowInternet *bool    `toml:"allow_internet"`
	AllowedHosts  []string `toml:"allowed_hosts"`
}

// networkOr returns inherited if the table says nothing of the network.
func (k networkKeys) networkOr(inherited openenv.Network) (openenv.Network, error) {
	mode := strings.ReplaceAll(strings.ToLower(k.NetworkMode), "_", "-")
	if k.AllowInternet != nil && !*k.AllowInternet {
		mode = cmp.Or(mode, "no-network")
	}
	switch {
	case mode == "no-network":
		return openenv.Network{Restricted: true}, nil
	case mode == "allowlist", mode == "" && len(k.AllowedHosts) > 0:
		return openenv.Network{Restricted: true, AllowedHosts: k.AllowedHosts}, nil
	case mode == "":
		return inherited, nil
	case mode == "public" && len(k.AllowedHosts) == 0:
		return openenv.Network{}, nil
	}
	return openenv.Network{}, fmt.Errorf("network_mode is %q; write public, no-network, or allowlist for allowed_hosts", k.NetworkMode)
}

func union(networks []openenv.Network) openenv.Network {
	all := openenv.Network{Restricted: true}
	for _, n := range networks {
		if !n.Restricted {
			return n
		}
		for _, host := range n.AllowedHosts {
			if !slices.Contains(all.AllowedHosts, host) {
				all.AllowedHosts = append(all.AllowedHosts, host)
			}
		}
	}
	return all
}
